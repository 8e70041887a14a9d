"""The error that each module of Horovod's Spark Estimators raises."""


def unsupported(module: str) -> ImportError:
    return ImportError(
        f"{module} is part of Horovod's Spark Estimators, which are not supported by Roundel. Instead, write the "
        "DataFrame to Parquet, and train with horovod.spark.run(fn), where fn reads its rank's share of the files.",
        name=module,
    )

"""Train a PyTorch model on a Spark DataFrame of scikit-learn's digits, inside a Spark ML pipeline.

python examples/spark_estimator.py --num-proc 2
"""

import argparse
import tempfile

import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import MaxAbsScaler
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

from horovod.spark.common.store import Store
from horovod.spark.torch import TorchEstimator

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--num-proc", type=int, default=2)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--store", help="a folder or URL that every executor can reach; by default a temporary folder")
args = parser.parse_args()

spark = SparkSession.builder.getOrCreate()
rows = [(Vectors.dense(pixels), int(digit)) for pixels, digit in zip(*load_digits(return_X_y=True), strict=True)]
training, held_out = spark.createDataFrame(rows, ["pixels", "digit"]).randomSplit([0.8, 0.2], seed=0)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
with tempfile.TemporaryDirectory() as folder:
    estimator = TorchEstimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.005),
        loss=torch.nn.CrossEntropyLoss(),
        feature_cols=["scaled"],
        label_cols=["digit"],
        validation=0.1,
        epochs=args.epochs,
        num_proc=args.num_proc,
        store=Store.create(args.store or folder),
    )
    pipeline = Pipeline(stages=[MaxAbsScaler(inputCol="pixels", outputCol="scaled"), estimator]).fit(training)

predictions = pipeline.transform(held_out).select("digit", "digit__output").collect()
accuracy = sum(digit == scores.argmax() for digit, scores in predictions) / len(predictions)
print(f"held-out accuracy: {accuracy:.1%}")

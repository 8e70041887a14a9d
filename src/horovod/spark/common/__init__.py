"""What all Spark Estimators use: `store`, `backend` and `estimator`."""

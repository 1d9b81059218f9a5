"""Run and sweep folders in S3 or Google Cloud Storage. All other code works on a local mirror of them."""

"""The shared tier's backend for an S3 bucket."""

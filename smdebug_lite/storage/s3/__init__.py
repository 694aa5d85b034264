"""Runs in S3: read in place, and written by way of a local spool. See docs/s3.md."""

"""Whole jobs: enrolment, identification and de-duplication, in this process or on dask."""

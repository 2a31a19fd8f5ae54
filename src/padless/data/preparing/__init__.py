"""Reading, encoding and storing as one cached job."""

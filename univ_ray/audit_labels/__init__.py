"""`univ-ray review`: likely wrong labels, near duplicates and outliers in a data set."""

"""What everything else is written in: dtypes, promotion, errors, views, and the table of scalar functions."""

"""The known arrangements of a row's columns, each read into a record."""

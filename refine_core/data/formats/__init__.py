"""One module for each file format. Each gives rows one by one, in bounded memory."""

"""`file_tools`: read, list, search, write and edit the files under one directory."""

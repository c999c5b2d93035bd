# Your own records, from data.path or data.loader.
name: file

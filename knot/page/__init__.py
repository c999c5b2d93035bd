"""The interactive HTML page of responses, their statements and their citations."""

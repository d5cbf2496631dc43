"""`fetch_tool`: download a URL and convert the response to text or media."""

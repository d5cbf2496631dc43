"""Text formatting that the terminal output and the HTML report share."""

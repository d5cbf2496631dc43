"""Assembly of a reply from the chunks of any provider."""

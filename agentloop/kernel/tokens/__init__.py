"""Token estimates for text, media and requests, and their calibration by reported usage."""

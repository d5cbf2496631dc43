"""The model catalog: traits by model name, prices and surcharges."""

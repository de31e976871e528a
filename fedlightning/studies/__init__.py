"""Studies: methods × settings × seeds, run side by side."""

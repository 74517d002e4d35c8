"""Reading Monitor logs, whatever wrote, saved or damaged them."""

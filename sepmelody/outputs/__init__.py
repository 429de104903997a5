"""Output directories. Every decision to replace or delete an output file is made here."""

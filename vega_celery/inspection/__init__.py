"""What an operator is shown, whatever draws it: lookups, folded trees, phrases and JSON. It only reads."""

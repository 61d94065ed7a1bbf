"""One module per operator family. `family.families` imports them all, which registers them."""

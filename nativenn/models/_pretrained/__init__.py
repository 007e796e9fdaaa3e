"""Published text models: their folders, their families and their heads."""

"""Chooses the recipe of `recipe: auto` by trying candidates on the training split."""

"""Records albumentations' Compose."""

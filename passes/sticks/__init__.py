"""The passes that give each tensor its layout in sticks, and then refine it."""

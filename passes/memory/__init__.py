"""The passes that give each buffer its place, in LX or in LPDDR5."""

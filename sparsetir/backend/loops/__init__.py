"""The passes that both targets share. They work on plain loops, after stage III."""

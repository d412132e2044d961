"""What the runner does with any network. The networks themselves stand in CodeBlocks.py."""

"""The instruction table: for each instruction, its operands, least architecture, spelling and meaning."""

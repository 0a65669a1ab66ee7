"""What goes to disk and to the screen: files, the ledger of them, plots and tables."""

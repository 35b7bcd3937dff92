from pplci.cli import console

raise SystemExit(console())

from refine_core.cli.main import main

main()

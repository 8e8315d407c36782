from pinfer_tune.cli.main import main

main()

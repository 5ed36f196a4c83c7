from acojax.cli.main import main

main()

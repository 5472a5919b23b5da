from kubeletdnat.cli.main import main

main()

from ge_builder.cli import main

main()

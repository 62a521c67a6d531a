from weft_orbax.cli import main

main()

from jaxmx.cli import main

main()

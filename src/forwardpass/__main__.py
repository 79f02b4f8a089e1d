"""`python -m forwardpass` is the forwardpass command."""

from forwardpass.cli.main import main

if __name__ == "__main__":
    main()

"""`python -m jaxcnn`."""

from jaxcnn.cli import main

if __name__ == "__main__":
    main()

"""One module for each kind, named after it, with its definition as `KIND`. `make kinds` writes the SDK from them."""

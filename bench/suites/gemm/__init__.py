"""4-bit products: linears, layers of experts, and a file for each library that runs them."""

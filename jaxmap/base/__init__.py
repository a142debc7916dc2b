"""What every layer uses: names, files, precision and small linear algebra."""

model: ../models/encoder
options: {prefix: 1.50}

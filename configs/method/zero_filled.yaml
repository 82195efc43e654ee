name: zero_filled

"""`lpaa demo`: a few photos, attacked, scored and drawn."""

"""`lpaa audit`: could someone with public models alone fool this classifier?"""

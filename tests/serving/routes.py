import re

import urllib3

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
WRONG = ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer "})


def open_routes(root, routes):
    """Those that any method reaches without the key."""

    def status(method, route, headers):
        url = root + re.sub(r"\{.*?\}", "x", route)
        return urllib3.request(method, url, headers=headers, redirect=False).status

    return {
        route
        for route in routes
        if any(status(method, route, headers) != 401 for method in METHODS for headers in WRONG)
    }

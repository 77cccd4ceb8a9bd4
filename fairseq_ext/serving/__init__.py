"""An HTTP server with LibreTranslate's interface, on Starlette and uvicorn."""

"""Adds the Recommenders page to Airflow, and the listener that closes a failed run in MLflow."""

from airflow.plugins_manager import AirflowPlugin

from factorflow.orchestration import plugin


class FactorflowPlugin(AirflowPlugin):
    name = "factorflow"
    listeners = [plugin]  # noqa: RUF012
    fastapi_apps = [{"name": "factorflow", "url_prefix": plugin.URL_PREFIX, "app": plugin.handle_request}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Recommenders",
            "href": plugin.get_page_url(),
            "destination": "nav",
            "url_route": "recommenders",
        }
    ]

# Gateways call every replica at this one address. It is apart from the API server's Service, which must
# leave out unready pods.
{{ include "recipe.service" list }}

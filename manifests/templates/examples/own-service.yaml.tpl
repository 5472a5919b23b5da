# In a seed with no router, each tenant needs this beside its recipe, and this name in KUBELETDNAT_ENDPOINT.
# The selector is Kamaji's. For k0smotron use `cluster: my-tenant`, and for vCluster `release: my-tenant`.
{{ include "recipe.tenantsService" (list "kamaji.clastix.io/name: my-tenant") }}

# Writes the values of cluster::diana that tests/cluster/diana/test_estimator.py checks: Rscript diana.R > diana.json
library(cluster)
set.seed(1)
draw <- function(values, width) round(matrix(values, ncol = width), 4)
cases <- list(
  normal = list(draw(rnorm(150), 3), "euclidean"),
  clumps = list(draw(rnorm(140) + 6 * sample(0:2, 140, replace = TRUE), 2), "euclidean"),
  skewed = list(draw(exp(2 * rnorm(160)), 4), "manhattan")
)
listed <- function(values) paste0("[", paste(sprintf("%.15g", values), collapse = ","), "]")
entries <- sapply(names(cases), function(name) {
  x <- cases[[name]][[1]]
  tree <- diana(x, metric = cases[[name]][[2]])
  sprintf(
    '"%s": {"metric": "%s", "coefficient": %.15g,\n"X": %s,\n"order": %s,\n"heights": %s}',
    name, cases[[name]][[2]], tree$dc, listed(t(x)), listed(tree$order - 1), listed(tree$height)
  )
})
cat("{", paste(entries, collapse = ",\n"), "}\n", sep = "")
